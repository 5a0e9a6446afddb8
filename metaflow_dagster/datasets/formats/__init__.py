"""One reader for each file format. `datasets.files` joins them into the reading of a delivery."""
