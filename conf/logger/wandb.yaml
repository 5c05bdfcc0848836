# Online when you are logged in, else offline.
name: wandb
project: ${oc.env:WANDB_PROJECT,bertlab} # the W&B project; default: $WANDB_PROJECT, else bertlab
entity: null   # the W&B team or user; default: that of your login
group: null    # the W&B group; a sweep brings its own
run_name: null # the run's name; default: $WANDB_NAME, else the name of the run folder
tags: null     # a tag or a [list]; default: $WANDB_TAGS
notes: null    # a description of the run; default: $WANDB_NOTES
texts: null    # true also uploads the most confident mistakes, with their texts
dir: null      # where the logger keeps its files; default: in the run folder, or $WANDB_DIR for W&B
