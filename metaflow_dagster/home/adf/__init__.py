"""Converts column mappings to and from the TabularTranslator JSON of Azure Data Factory's copy activity."""
