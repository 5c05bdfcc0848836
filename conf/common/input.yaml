# @package data
# How a table is read, in every command that reads one.
text: null       # the column of the text, or a [list] to join; default: as in training, else a usual name
text_pair: null  # the column of a second text, or a [list] to join
id: null         # the column that names each row in the output
encoding: null   # the files' text encoding; default: detected
columns: null    # [names] for a table without a header, or for records that are lists
sheet: null      # the sheet of a workbook; default: its only one
max_length: null # tokens per input; default: the task's, or what the model was trained with
