"""One sheet of a workbook as columns of text.

Calamine reads the cells of every format. `xlsx`, `xlsb`, `xls` and `ods` each survey a sheet first, for what calamine
does not tell.
"""
