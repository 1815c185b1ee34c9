# Each weight stays near its own value, the more so the stronger its input is.
plugin: imatrix
