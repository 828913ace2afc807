<?xml version="1.0" encoding="utf-8"?>
<service>
  <short>stillproxy</short>
  <description>The port on which load balancers and "stillproxy nodes" ask a node for its health.</description>
  <port protocol="tcp" port="10256"/>
</service>
