<?xml version="1.0" encoding="utf-8"?>
<service>
  <short>stillproxy-publish</short>
  <description>Nodes pull the published services from a master on port 8008.</description>
  <port protocol="tcp" port="8008"/>
</service>
