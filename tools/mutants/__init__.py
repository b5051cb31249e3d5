"""Draws mutants at random with cosmic-ray, and counts those that the gate and the other tests catch."""
