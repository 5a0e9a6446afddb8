"""The fields that the merge adds to a table's own."""

from datetime import datetime
from enum import IntEnum

# In stored rows. Each audit field is its role's name behind an underscore.
KEY = "_key"
INSERTED = "_inserted"
LAST_UPDATED = "_last_updated"
ROW_HASH = "_row_hash"
LOAD_ID = "_load_id"
IS_DELETED = "_is_deleted"
IS_INFERRED = "_is_inferred"
VALID_FROM = "_valid_from"
VALID_TO = "_valid_to"
IS_CURRENT = "_is_current"

# In events, and so in the journal
AT = "_at"
KIND = "_kind"
DELIVERY = "_delivery"

# During one merge
MEMBER = "_member"
RANK = "_rank"

BEGINNING = datetime(1900, 1, 1)  # the start of a version whose real start is not known
UNKNOWN_KEY = -1
UNKNOWN_HASH = "0" * 32  # in its place, in a table with a hash key
NO_DELIVERY = 0  # the source of adopted rows


class Kind(IntEnum):
    """What an event says of its member. These numbers are stored, and order the events of one delivery and time."""

    ROW = 1  # it had these values
    SAME = 2  # it had the values that it had just before
    PRESENT = 3  # a complete delivery whose rows carry their own times had it
    DELETE = 4
    ENDED = 5  # an adopted version ended with no successor, and was not flagged as deleted
    BAD = 6  # a complete delivery had a row for it that could not be read
    NOTHING = 7  # nothing; in the journal, that the member's rows were all corrected away
    IMPLIED = 8  # a complete delivery left no entry: the member was as before, or was absent as before
    PIN = 9  # a stored version starts here although it repeats its neighbour
