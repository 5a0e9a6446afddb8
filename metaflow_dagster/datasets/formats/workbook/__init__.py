"""Reads one sheet of a workbook as columns of text. Start at `reader`.

Calamine reads the cells of every format. `xlsx`, `xlsb`, `xls` and `ods` each scan a sheet first, for what calamine
does not tell.
"""
