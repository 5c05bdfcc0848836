# @package _global_
# RACE: reading comprehension with four options.
defaults:
  - family/choice

task:
  name: race
  source:
    name: race
    folders: [RACE]
    files: {train: [train], dev: [dev], test: [test]}
    hub: ehovy/race
    hub_splits:
      train: [high/train, middle/train]
      dev: [high/validation, middle/validation]
      test: [high/test, middle/test]
