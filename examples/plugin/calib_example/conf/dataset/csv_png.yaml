# A folder for each episode, with steps.csv and a folder of PNG files for each camera.
defaults: [auto]
plugin: csv_png
delimiter: "," # between the cells of a row
