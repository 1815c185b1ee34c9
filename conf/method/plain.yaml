# Each weight stays near its own value. It needs no data.
plugin: plain
