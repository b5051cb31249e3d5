"""Plants faults and harmless changes in copies of the project, and runs the gate on each."""
