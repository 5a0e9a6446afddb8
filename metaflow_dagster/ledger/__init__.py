"""The bookkeeping in the warehouse, which commits with the data: loads, holds, undo data and their stored format."""
