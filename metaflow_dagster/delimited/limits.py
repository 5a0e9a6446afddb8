"""How much a file may ask of a reader. All are far above real use."""

MAX_COLUMNS = 4096
MAX_RECORD_BYTES = 16 * 2**20
