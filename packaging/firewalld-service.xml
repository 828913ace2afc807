<?xml version="1.0" encoding="utf-8"?>
<service>
  <short>stillproxy</short>
  <description>Load balancers and "stillproxy nodes" ask a node for its health on port 10256. Nodes agree on floating addresses on port 7956.</description>
  <port protocol="tcp" port="10256"/>
  <port protocol="tcp" port="7956"/>
  <port protocol="udp" port="7956"/>
</service>
