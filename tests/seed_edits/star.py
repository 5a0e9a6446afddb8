"""A small star whose seeds follow from a set of choices. An edit of the seeds is a change of one choice.

    part files -> (stg.part) -> dw.part <- dw.sale <- (stg.sale) <- sale files
                                 |   \\      |
                        (mart.part)   dw.site           (dw.rate) <- a file or a database

To cover a new seed field, add a choice to CHOICES and use it in the table that it suits. Any mix of choices must give
valid seeds under which a fresh home loads all the files of feeds.py.
"""

import csv
import io
from types import SimpleNamespace

from metaflow_dagster.metadata.settings import AUDIT_ROLES

# The first value of each is the default.
CHOICES = {
    # The whole home
    "folder": ["in", "feed"],
    "connection": ["", "lake"],
    "row_order": ["as written", "tables reversed", "columns reversed"],
    "audit": [(), AUDIT_ROLES, ("valid_from", "is_deleted", "load_id")],
    "labels": [False, True],
    "limit": ["100%", "50"],
    "house_type": [("amount", "decimal(9,3)"), ("amount", "decimal(14,4)"), ("cost", "decimal(9,3)")],
    "key_type": ["text", "int", "bigint"],
    "normalize": ["", "zeros"],
    # How the part files are read
    "part_dataset": ["parts", "catalogue"],
    "part_feed": ["part", "other_part"],
    "spelt_out": [False, True],
    "quote": ["", "none"],
    "encoding": ["", "latin-1"],
    "escape": ["", "\\"],
    "comment": ["", "4"],
    "skip_footer": ["", "1"],
    "decimal": ["", ".", ","],
    "null_values": ["", "-"],
    "timezone": ["", "Asia/Tokyo"],
    # dw.part
    "part": ["there", "away", "inactive"],
    "part_name": [("dw.part", ""), ("core.item", "dw.part")],
    "part_staging": ["", "replace", "append"],
    "part_second_source": [None, "", "tier"],  # None: it has none; otherwise the column that it feeds
    "part_load": ["merge", "append"],
    "part_where": ["", "code <> '1'", "town <> 'Rye'"],
    "deletes": ["missing", "", "op = 'D'"],
    "changed_at": [("", ""), ("ts", ""), ("ts", "batch")],  # and the sequence
    "part_key": ["site code", "code site", "code"],
    "part_surrogate": ["bigint", "int", None],
    "part_surrogate_name": [("sk", ""), ("part_key", "sk")],
    "code_name": [("code", ""), ("number", "code")],
    "part_site": ["plain", "reference"],
    "town": ["2", "1", "0", None],
    "town_name": [("town", ""), ("city", "town")],
    "town_source": [("town", ""), ("tier", ""), ("", "upper(town)")],
    "town_type": ["text", "", "varchar(20)"],
    "tier": ["1", "2", "0", None],
    "tier_cells": [{}, {"optional": "true"}, {"sensitive": "true"}, {"allowed": "gold|-"}],
    "price": ["house", "double", "text", None],
    "seen": [None, "%d/%m/%Y %H:%M", "%m/%d/%Y %H:%M"],
    "note": [None, "note", "*"],
    # dw.site
    "site": ["away", "there"],
    "site_surrogate": [True, False],
    "site_scd": ["1", "2"],
    "site_skips": [None, "1", "2"],
    "on_drift": ["", "add"],
    # dw.sale
    "sale": ["there", "away", "inactive"],
    "sale_name": [("dw.sale", ""), ("dw.order_line", "dw.sale")],
    "sale_feed": ["sale", "other_sale"],
    "sale_staging": ["", "append", "replace"],
    "sale_load": ["append", "merge", "replace", "consolidate"],
    "sale_files": ["dated", "dated, adding rewrites", "undated"],
    "sale_where": ["", "code <> '1'"],
    "sale_surrogate": [False, True],
    "qty": ["int", "bigint", "decimal(12,1)", "text"],
    "qty_rule": [{}, {"allowed": "1|2"}, {"check": "cast(qty as double) <> 2"}],
    "shipped_required": ["", "true"],
    "check": [
        None,
        {"check": "ids", "sql": "select id from {this} where id < 0"},
        {"check": "total", "sql": "select 1", "equals": "select 2", "connection": "warehouse", "tolerance": "1"},
        {"check": "warning", "sql": "select 1", "severity": "warn"},
    ],
    "sale_part": ["site + code", "code + site", "", None],
    "sale_part_name": [("part", ""), ("item", "part")],
    "as_of": ["sold", "shipped", "current"],
    "sold_type": ["date", "timestamp"],
    "on_missing": ["infer", "unknown", "reject"],  # left empty, it would hold site `2` as a look-alike of `02`
    "sale_site": ["reference", "plain", None],
    # Beside the star
    "mart": [None, "copy", "query", "other query"],
    "target": [None, "out/a.csv", "out/b.csv"],
    "formulas": ["", "keep"],
    "rate": [None, "main.rate", "main.other_rate", "sheet first", "sheet second", "records first", "records second"],
    "rate_load": ["append", "merge", "replace"],
    "watermark": [("id", ""), ("id", "1"), ("serial", "")],
}
_READING_OPTIONS = ("quote", "encoding", "escape", "comment", "skip_footer", "decimal", "timezone")
DEFAULTS = {name: values[0] for name, values in CHOICES.items()}
RENAMES = [name for name in CHOICES if name.endswith("_name")]  # their values are (name, renamed_from)

# The seed fields that no choice edits, and why.
NOT_EDITED = {
    **dict.fromkeys(("tables.csv:publish", "datasets.csv:retention"), "A copy changes nothing in its table."),
    "tables.csv:changes": "It needs a PostgreSQL source. tests/log turns it on and off.",
    **dict.fromkeys(("views.csv:view", "views.csv:sql", "views.csv:description"), "A view stores no rows."),
    "datasets.csv:footer_count": "It only holds files, and one with a footer could not be read without skip_footer.",
}


class Star(SimpleNamespace):
    """The seeds for one set of choices."""

    def __init__(self, choices):
        super().__init__(**DEFAULTS | choices)
        self.datasets, self.tables, self.columns, self.queries = [], [], [], {}
        self.has_part, self.has_site, self.has_sale = (state != "away" for state in (self.part, self.site, self.sale))
        self.part_merges = self.part_load == "merge"
        for wanted, add in [
            (self.has_site, self._site),
            (self.has_part, self._part),
            (self.has_sale, self._sale),
            (self.has_part and self.mart, self._mart),
            (self.rate or not (self.has_part or self.has_site or self.has_sale), self._rate),
        ]:
            if wanted:
                add()

    @property
    def audit_names(self):
        return {role: f"dw_{role}" if role in self.audit else f"_{role}" for role in AUDIT_ROLES}

    def seeds(self):
        """Give the rows of each seed."""
        label = {"description": "Words"} if self.labels else {}
        step = {name: -1 if self.row_order == f"{name} reversed" else 1 for name in ("tables", "columns")}
        checks = [{"table": self.sale_name[0], **self.check, **label}] if self.check and self.has_sale else []
        return {
            "checks.csv": checks,
            "datasets.csv": [row | label | ({"asset": "upstream/{table}"} if label else {}) for row in self.datasets],
            "tables.csv": [row | label for row in self.tables[:: step["tables"]]],
            "columns.csv": [row | label for row in self.columns[:: step["columns"]]],
            "data_types.csv": [{"name": self.house_type[0], "type": self.house_type[1], **label}],
        }

    def files(self):
        """Give the text of each file that defines the home, by path."""
        settings = ["parallel = 1", "[connections.lake]", f'url = "{self.folder}"']
        settings += ["[connections.erp]", 'url = "sqlite:///erp.sqlite"', "[audit_columns]"]
        settings += [f'{role} = "{self.audit_names[role]}"' for role in self.audit]
        texts = {name: _csv(rows) for name, rows in self.seeds().items()} | {"settings.toml": "\n".join(settings)}
        return {f"metadata_seeds/{name}": text for name, text in texts.items()} | self.queries

    def _files(self, dataset, path, **cells):
        place = {"connection": "lake", "path": path} if self.connection else {"path": f"{self.folder}/{path}"}
        self.datasets.append({"dataset": dataset, **place, **cells})

    def _table(self, table, source, columns=(), **cells):
        group = {"project": "shop", "stage": "1", "max_age": "9w", "x_owner": "sales"} if self.labels else {}
        self.tables.append({"table": table, "source": source, **group, **cells})
        self.columns += [{"table": table, **column} for column in columns if column]

    def _staged(self, table, dataset, feed, staging):
        """Give the cells that name a table's source, and put staging in front of it if that is chosen."""
        if not staging:
            return {"source": dataset, "parameters": f"feed={feed}"}
        self._table(table, dataset, load=staging, parameters=f"feed={feed}")
        return {"source": table}

    def _site(self):
        headless = self.site_skips is not None
        self._files("sites", "site/{date}.csv", **{"header": "false", "skip_rows": self.site_skips} if headless else {})
        columns = [
            self.site_surrogate and {"column": "site_key", "key": "surrogate"},
            {"column": "site", **self._key_cells, "key": "business", "source": "#1" * headless},
            {"column": "name", "type": "text", "scd": self.site_scd, "source": "#2" * headless},
        ]
        self._table("dw.site", "sites", columns, on_drift=self.on_drift)

    def _site_column(self, kind):
        if kind == "reference" and self.has_site:
            return {"column": "site", "references": "dw.site", "as_of": "current", "on_missing": "infer"}
        return kind and {"column": "site", **self._key_cells}

    @property
    def _part_key(self):
        return self.part_key.split() if self.part_merges else []

    @property
    def _part_has_surrogate(self):
        return bool(self.part_surrogate) or len(self._part_key) > 1

    @property
    def _part_has_two_sources(self):
        return self.part_merges and self.part_second_source is not None

    @property
    def _key_cells(self):
        return {"type": self.key_type, "normalize": self.normalize * (self.key_type == "text")}

    def _part(self):
        options = {name: getattr(self, name) for name in _READING_OPTIONS}
        options |= {"format": "csv", "delimiter": ",", "skip_rows": "0", "ready": "_SUCCESS"} if self.spelt_out else {}
        self._files(self.part_dataset, "{feed}/{date}.csv", null_values=self.null_values, **options)
        deletes = self.deletes if self.part_merges else ""
        staging = "replace" if self.part_staging and deletes == "missing" else self.part_staging
        source = self._staged("stg.part", self.part_dataset, self.part_feed, staging)
        if self._part_has_two_sources:
            self._files("second", "other_part/{date}.csv")
            source["source"] += "|second"
        self._table(
            self.part_name[0],
            **source,
            columns=self._part_columns(),
            renamed_from=self.part_name[1],
            load=self.part_load,
            active="false" * (self.part == "inactive"),
            where=self.part_where,
            max_rejects=self.limit,
            deletes=deletes,
            max_deletes=self.limit * bool(deletes),
            changed_at=self.changed_at[0] * self.part_merges,
            sequence=self.changed_at[1] * self.part_merges,
            max_ahead="1w" * self.labels,
        )

    def _part_columns(self):
        def scd(kind):
            return {"scd": kind * self.part_merges}

        keys = {
            "site": self._site_column(self.part_site),
            "code": {**_named(self.code_name), **self._key_cells, "source": "code"},
        }
        source, expression = self.town_source
        town = {**_named(self.town_name), "type": self.town_type, "source": source, "expression": expression}
        tier_from = {"from": "second" * (self._part_has_two_sources and self.part_second_source == "tier")}
        notes = {"note": {"column": "note", "optional": "true"}, "*": {"column": "*", "source": "/^note$/"}}
        surrogate = {**_named(self.part_surrogate_name), "type": self.part_surrogate, "key": "surrogate"}
        return [
            self._part_has_surrogate and surrogate,
            *({**keys[name], "key": "business"} for name in self._part_key),
            *(column for name, column in keys.items() if name not in self._part_key),
            self.town and town | scd(self.town),
            self.tier and {"column": "tier", "type": "text", **scd(self.tier), **self.tier_cells, **tier_from},
            self.price and {"column": "price", "type": self.house_type[0] if self.price == "house" else self.price},
            self.seen and {"column": "seen", "type": "timestamp", "format": self.seen},
            notes.get(self.note),
        ]

    def _sale(self):
        appends = self.sale_load == "append"
        staging = "" if self.sale_load == "consolidate" else self.sale_staging
        undated = self.sale_files == "undated" and appends and not staging
        self._files("sales", "{feed}/*.csv" if undated else "{feed}/{date}.csv")
        columns = [
            self.sale_surrogate and {"column": "sale_key", "key": "surrogate"},
            {"column": "id", "type": "int", "key": "business" * (self.sale_load == "merge")},
            {"column": "sold", "type": self.sold_type},
            {"column": "shipped", "type": "date", "required": self.shipped_required},
            {"column": "qty", "type": self.qty, **self.qty_rule},
            self._site_column(self.sale_site),
            self.has_part and self.part_merges and self.sale_part is not None and self._part_reference(),
        ]
        self._table(
            self.sale_name[0],
            **self._staged("stg.sale", "sales", self.sale_feed, staging),
            columns=columns,
            renamed_from=self.sale_name[1],
            load=self.sale_load,
            active="false" * (self.sale == "inactive"),
            where=self.sale_where,
            max_rejects=self.limit,
            on_rewrite="replace" if undated else "add" * (appends and "adding" in self.sale_files),
        )

    def _part_reference(self):
        by_name = "" if self.code_name[0] == "code" else self.part_key.replace(" ", " + ")
        has_integer_key = self._part_has_surrogate or self.key_type != "text"
        return {
            **_named(self.sale_part_name),
            "references": self.part_name[0],
            "source": (self.sale_part or by_name) if len(self._part_key) > 1 else "code",
            "as_of": self.as_of,
            "on_missing": self.on_missing if has_integer_key or self.on_missing != "unknown" else "infer",
        }

    def _mart(self):
        code, source, audit = self.code_name[0], self.part_name[0], self.audit_names
        if "query" in self.mart:
            real = [f"not {audit[role]}" for role in ("is_deleted", "is_inferred") if self.part_merges]
            real += [f"{code} is not null", f"cast({code} as text) <> '{'-1' if self.mart == 'query' else '3'}'"]
            self.queries["mart.sql"] = f"select distinct {code} from {source} where {' and '.join(real)}"
            self.datasets.append({"dataset": (source := "query"), "connection": "warehouse", "path": "mart.sql"})
        if self.target:
            self.datasets.append({"dataset": "export", "path": self.target, "formulas": self.formulas})
        columns = [{"column": "code", "type": "text", "source": code}]
        cells = {"load": "replace", "max_deletes": "100%", "target": "export" * bool(self.target)}
        self._table("mart.part", source, columns, **cells)

    def _rate(self):
        in_database, cells = "." in (self.rate or ""), {}
        if in_database:
            self.datasets.append({"dataset": "rates", "connection": "erp", "path": self.rate})
            cells = (
                dict(zip(("watermark", "lookback"), self.watermark, strict=True)) if self.rate_load != "replace" else {}
            )
        else:
            option, value = (self.rate or "sheet first").split()
            self._files("rates", "rates.xlsx" if option == "sheet" else "rates.json", **{option: value})
        columns = [
            {"column": "id", "type": "int", "key": "business" * (self.rate_load == "merge")},
            {"column": "rate", "type": "int"},
        ]
        self._table("dw.rate", "rates", columns, load=self.rate_load, **cells)


def _named(name):
    return {"column": name[0], "renamed_from": name[1]}


def _csv(rows):
    text = io.StringIO()
    rows = [{name: cell for name, cell in row.items() if cell} for row in rows]
    writer = csv.DictWriter(text, list(dict.fromkeys(name for row in rows for name in row)), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def edits(choices, name):
    """List the values that an edit may give a choice. A name changes to the other one, and says what it was."""
    value = (DEFAULTS | choices)[name]
    if name in RENAMES:
        return [(other, value[0]) for other, _ in CHOICES[name] if other != value[0]]
    return [other for other in CHOICES[name] if other != value]
