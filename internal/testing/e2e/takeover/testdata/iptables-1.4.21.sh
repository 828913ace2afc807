# Acts as the tools of iptables 1.4.21 do, on top of a newer $REAL. $BUILD is "upstream", or
# "centos" for CentOS 7.4 and later, which gained --wait with seconds and a restore that locks.
tool=${0##*/}
refuse() {
	echo "$tool v1.4.21: $1" >&2
	exit 2
}

if [ "$BUILD" = upstream ]; then
	# Its iptables locks an abstract socket, and its restore nothing.
	XTABLES_LOCKFILE=$XTABLES_LOCKFILE.$tool
fi

previous=
for argument; do
	shift
	case $BUILD:$tool:$previous:$argument in
	upstream:*-restore:*:--noflush | upstream:*-restore:*:--counters | upstream:*-restore:*:--test | upstream:*-restore:*:-[nct]) ;;
	upstream:*-restore:*:-*)
		# It goes on to read standard input, also after --version.
		echo "$tool: unrecognized option '$argument'" >&2
		continue
		;;
	upstream:*-restore:*)
		echo "Can't open $argument: No such file or directory" >&2
		exit 1
		;;
	*-save:*:--version | *-save:*:-V) echo "$tool: unrecognized option '$argument'" >&2; continue ;;
	*:--version | *:-V) echo "$tool v1.4.21"; exit ;;
	*:--random-fully) refuse 'unknown option "--random-fully"' ;;
	upstream:*:--wait:[0-9]* | upstream:*:-w:[0-9]*) refuse "Bad argument \`$argument'" ;;
	upstream:*:--wait=* | upstream:*:--wait-interval* | upstream:*:-W) refuse "unknown option \"$argument\"" ;;
	esac
	set -- "$@" "$argument"
	previous=$argument
done

case $tool in
*-restore)
	input=$(cat)
	case $input in *--random-fully*) refuse 'unknown option "--random-fully"' ;; esac
	printf '%s\n' "$input" | "$REAL" "$@"
	;;
*) exec "$REAL" "$@" ;;
esac
