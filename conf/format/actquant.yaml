# The folder of preprocessed inputs that ActQuant reads. Needs no weights.
plugin: actquant
