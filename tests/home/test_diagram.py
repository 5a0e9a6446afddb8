import pytest

from metaflow_dagster.home.diagram import diagram
from metaflow_dagster.metadata.catalog import FoundTable, build_catalog
from metaflow_dagster.metadata.seeds import read_seeds

SEEDS = {
    "datasets.csv": "dataset,path\nfeed,in/{table}.csv\n",
    "tables.csv": "table,source,load\ndw.shop,feed\nstg.sale,feed,append\ndw.sale,stg.sale,append\nraw.*,feed,append\n",
    "columns.csv": "table,column,type,key,references\ndw.shop,code,text,business\ndw.sale,sold_at,,,dw.shop\n",
}


@pytest.fixture
def seeds(tmp_path):
    (tmp_path / "metadata_seeds").mkdir()
    for name, text in SEEDS.items():
        (tmp_path / "metadata_seeds" / name).write_text(text)
    return read_seeds(tmp_path)


def test_a_selected_table_is_drawn_with_its_source_and_its_parent(seeds):
    lines = {line.strip() for line in diagram(build_catalog(seeds), ["dw.sale"]).splitlines()}
    nodes = {'t0["dw.sale<br>append"]', 't1["stg.sale<br>append"]', 't2["dw.shop<br>merge"]'}
    assert nodes | {"t1 --> t0", 't0 -. "sold_at" .-> t2'} <= lines
    assert not any("feed" in line for line in lines)


def test_a_name_from_the_data_stays_text(seeds):
    drawn = diagram(build_catalog(seeds, {"raw.*": [FoundTable('a"]\n<b>`x`;#')]}), ["raw.*"])
    assert 't0["raw.a#34;#93;#10;#60;b#62;#96;x#96;#59;#35;<br>append"]' in drawn
