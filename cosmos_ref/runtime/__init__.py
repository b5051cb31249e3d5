"""Running a plan: loading its components, the two pipelines, and writing and replaying results."""
