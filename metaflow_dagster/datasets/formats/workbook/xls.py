"""Scans a sheet of an Excel 97-2003 workbook. That format keeps a sheet within the limit of cells."""

from io import StringIO

from metaflow_dagster.datasets.formats.workbook.cells import SheetScan, format_code


def scan_xls(data: bytes, sheet: str) -> SheetScan:
    """Scans one sheet with xlrd. Raises ValueError for a damaged file."""
    import xlrd  # type: ignore[import-untyped]

    try:
        book = xlrd.open_workbook(
            file_contents=data, formatting_info=True, on_demand=True, ragged_rows=True, logfile=StringIO()
        )
        cells = book.sheet_by_name(sheet)
    except (xlrd.XLRDError, xlrd.compdoc.CompDocError, AssertionError) as fault:
        raise ValueError(fault) from None
    custom = {number: each.format_str for number, each in book.format_map.items() if each.format_str}
    codes = {index: format_code(style.format_key, custom) for index, style in enumerate(book.xf_list)}
    scan = SheetScan()
    for number, row in enumerate(cells.get_rows()):
        for column, cell in enumerate(row):
            if cell.ctype in (xlrd.XL_CELL_NUMBER, xlrd.XL_CELL_DATE):
                scan.note_number(number, column, float(cell.value), codes.get(cell.xf_index, ""))
    return scan
