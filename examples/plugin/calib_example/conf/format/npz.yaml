# One NumPy archive for each sample.
plugin: npz
compress: false # smaller files, written more slowly
