"""Column mappings to and from the TabularTranslator JSON of Azure Data Factory's copy activity."""

from metaflow_dagster.home.adf.exporting import MappingExport, export_mapping
from metaflow_dagster.home.adf.importing import MappingImport, import_mapping

__all__ = ["MappingExport", "MappingImport", "export_mapping", "import_mapping"]
