"""One sheet of a workbook as columns of text."""
