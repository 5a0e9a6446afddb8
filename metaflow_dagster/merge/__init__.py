"""The one merge, in pure Polars: stored rows and new events in, a change set out."""
