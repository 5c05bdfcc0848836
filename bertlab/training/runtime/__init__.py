"""What a pass runs on: processes, devices, memory and number formats."""
