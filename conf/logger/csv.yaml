name: csv # only metrics.csv, which every run writes
