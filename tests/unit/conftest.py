from tests.unit.project import project, torch_project  # noqa: F401
