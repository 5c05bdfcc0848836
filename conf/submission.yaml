runs: null          # a sweep, a folder of runs or of their `eval split=test`, or a [list]; the best on dev are taken
out: submission.zip # the zip file to write
overwrite: false    # replace that file if it exists
