"""Database and Spark fixtures for the export tests."""

from databases import database, mariadb, postgres
from engines import spark

__all__ = ["database", "mariadb", "postgres", "spark"]
