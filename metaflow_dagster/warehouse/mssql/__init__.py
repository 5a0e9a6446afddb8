"""The warehouse on SQL Server and Azure SQL, through mssql-python. Start at server.py."""
