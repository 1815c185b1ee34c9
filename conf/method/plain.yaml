# Rounds each weight to the nearest value, without any data.
plugin: plain
