import pytest


@pytest.fixture(params=["sqlite", "postgres"])
def database(request, tmp_path):
    return (
        f"sqlite:///{tmp_path}/test.db" if request.param == "sqlite" else request.getfixturevalue("postgres")
    )
