import pytest

from metaflow_dagster.errors import MetadataError
from tests.homes import dimension


@pytest.mark.parametrize(
    ("seed", "saved_as"),
    [
        ("columns.csv", "colums.csv"),
        ("columns.csv", "column.xlsx"),
        ("columns.csv", "columns.csv.txt"),
        ("columns.csv", "columns"),
        ("tables.csv", "tabels.csv"),
        ("datasets.csv", "data_sets.csv"),
        ("data_types.csv", "datatypes.csv"),
        ("settings.toml", "setting.toml"),
        ("settings.toml", "settings.yaml"),
        ("settings.toml", "settings.toml.txt"),
    ],
)
def test_a_misspelt_seed_gets_a_suggestion(home, seed, saved_as):
    home.one_table(dimension())
    home.seeds(data_types=[{"name": "code", "type": "text"}])
    folder = home.path / "metadata_seeds"
    (folder / seed).rename(folder / saved_as)
    with pytest.raises(MetadataError) as raised:
        home.validate()
    (problem,) = raised.value.problems
    assert f"there is '{saved_as}'. Did you mean '{seed}'?" in problem.message
    (folder / saved_as).rename(folder / seed)
    home.validate()


def test_other_files_are_left_alone(home):
    home.one_table(dimension())
    (home.path / "metadata_seeds/settings.toml").unlink()
    for name in ("colums.csv", "README.md", "settings.toml.example", "~$data_types.csv", "data_notes.csv"):
        home.put(f"metadata_seeds/{name}", "")
    assert list(home.validate().tables) == ["dw.part"]
