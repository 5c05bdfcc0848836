name: none # nothing beside the run folder
