"""Fixtures for SQL engines that evaluate an expression over a table. Servers are local only."""

import json
import os
import shutil
import socket
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
import pytest

SERVER_USER = "nobody" if os.geteuid() == 0 else None  # PostgreSQL and MariaDB do not run as root
SESSION_TIME_ZONE = "America/New_York"  # not UTC, to expose time zone dependence


def find_program(name):
    candidate_paths = [
        *Path("/usr/lib/postgresql").glob(f"*/bin/{name}"),
        *Path("/usr/sbin").glob(name),
    ]
    return shutil.which(name) or max(candidate_paths, default=None)


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def create_server_directory():
    with tempfile.TemporaryDirectory(prefix="calibrant-") as directory:
        if SERVER_USER:
            shutil.chown(directory, SERVER_USER)
        yield directory


@pytest.fixture(scope="session")
def postgres(unavailable):
    """A connection to a temporary PostgreSQL server with its default settings, JIT included."""
    import psycopg

    if not (find_program("initdb") and find_program("pg_ctl")):
        unavailable("the PostgreSQL server is not installed")
    port = find_free_port()
    with create_server_directory() as directory:

        def run_program(name, *arguments):
            command = [find_program(name), "-D", f"{directory}/data", *arguments]
            options = {"user": SERVER_USER, "cwd": directory, "stdout": subprocess.DEVNULL}
            subprocess.run(command, check=True, **options)

        run_program("initdb", "-U", "test", "-A", "trust", "-E", "UTF8", "--no-locale", "--no-sync")
        server_options = f"-h 127.0.0.1 -p {port} -k {directory} -F"
        run_program("pg_ctl", "-o", server_options, "-l", f"{directory}/log", "-w", "start")
        try:
            address = {"host": "127.0.0.1", "port": port, "user": "test", "dbname": "postgres"}
            with psycopg.connect(**address, autocommit=True) as connection:
                yield connection
        finally:
            run_program("pg_ctl", "-m", "immediate", "-w", "stop")


@pytest.fixture(scope="session")
def mariadb(unavailable):
    """A connection to a temporary MariaDB server, whose default collation ignores case."""
    import pymysql

    if not (find_program("mariadbd") and find_program("mariadb-install-db")):
        unavailable("the MariaDB server is not installed")
    with create_server_directory() as directory:
        settings = ["--no-defaults", f"--datadir={directory}/data", "--innodb-log-file-size=8M"]
        options = {"user": SERVER_USER, "cwd": directory, "stdout": subprocess.DEVNULL}
        subprocess.run([find_program("mariadb-install-db"), *settings], check=True, **options)
        settings += [f"--socket={directory}/socket", f"--log-error={directory}/log"]
        settings += ["--skip-networking", "--skip-grant-tables", "--character-set-server=utf8mb4"]
        with subprocess.Popen([find_program("mariadbd"), *settings], **options) as server:
            try:
                deadline = time.monotonic() + 60
                while not Path(directory, "socket").exists():
                    assert server.poll() is None, Path(directory, "log").read_text()
                    assert time.monotonic() < deadline, "MariaDB did not start within 60 s"
                    time.sleep(0.1)
                with pymysql.connect(unix_socket=f"{directory}/socket") as connection:
                    connection.cursor().execute("CREATE DATABASE calibrant")
                    connection.select_db("calibrant")
                    yield connection
            finally:
                server.kill()


class Database:
    """Evaluates an expression over the given columns. NULL is returned as NaN."""

    placeholder = "?"

    def __init__(self, dialect, connection):
        self.dialect, self.connection = dialect, connection

    def __call__(self, expression, columns, casts=None):
        """Evaluate `expression` over `columns`. `casts` maps column names to SQL types."""
        columns = {name: np.asarray(v, dtype=object).tolist() for name, v in columns.items()}
        self.load_table({"row_index": list(range(len(next(iter(columns.values())))))} | columns)
        for name, sql_type in (casts or {}).items():
            self.convert_column(name, sql_type)
        rows = self.execute(f"SELECT {expression} FROM cases ORDER BY row_index")
        assert all(value is None or (type(value) is float and value == value) for (value,) in rows)
        return np.array(rows, dtype=float)[:, 0]

    def execute(self, statement):
        cursor = self.connection.execute(statement)
        return cursor.fetchall() if cursor.description else None

    def quote(self, name):
        return '"' + name.replace('"', '""') + '"'

    def get_type(self, values):
        """Return the SQL type of the first value."""
        return {str: "TEXT", int: "BIGINT", float: "DOUBLE PRECISION", bool: "BOOLEAN"}[
            type(values[0])
        ]

    def load_table(self, columns):
        schema = ", ".join(f"{self.quote(n)} {self.get_type(v)}" for n, v in columns.items())
        self.execute("DROP TABLE IF EXISTS cases")
        self.execute(f"CREATE TABLE cases ({schema})")
        self.insert(list(columns.values()))

    def insert(self, columns):
        placeholders = ", ".join([self.placeholder] * len(columns))
        rows = list(zip(*columns, strict=True))
        self.connection.cursor().executemany(f"INSERT INTO cases VALUES ({placeholders})", rows)

    def convert_column(self, name, sql_type):
        cast = f"CAST({name} AS {sql_type.partition(' COLLATE')[0]})"
        self.execute(f"ALTER TABLE cases ALTER {name} TYPE {sql_type} USING {cast}")


class SQLite(Database):
    def convert_column(self, name, sql_type):
        """SQLite has no date or narrow types, so this changes only the affinity and collation."""
        self.execute(f"ALTER TABLE cases RENAME {name} TO unconverted_{name}")
        self.execute(f"ALTER TABLE cases ADD {name} {sql_type}")
        self.execute(f"UPDATE cases SET {name} = unconverted_{name}")


class DuckDB(Database):
    def insert(self, columns):
        select_list = ", ".join(["unnest(?)"] * len(columns))
        self.connection.execute(f"INSERT INTO cases SELECT {select_list}", columns)


class PostgreSQL(Database):
    placeholder = "%s"


class MySQL(Database):
    placeholder = "%s"

    def execute(self, statement):
        with self.connection.cursor() as cursor:
            cursor.execute(statement)
            return cursor.fetchall()

    def quote(self, name):
        return "`" + name.replace("`", "``") + "`"

    def insert(self, columns):
        """MySQL has no NaN and no infinity, so they become NULL and the largest double."""

        def make_finite(value):
            if not isinstance(value, float):
                return value
            return None if value != value else min(max(value, -max_double), max_double)

        max_double = sys.float_info.max
        super().insert([list(map(make_finite, column)) for column in columns])

    def convert_column(self, name, sql_type):
        sql_type = {"REAL": "FLOAT", "TIMESTAMP": "DATETIME(6)"}.get(sql_type, sql_type)
        if sql_type == "BOOLEAN":
            self.execute(f"UPDATE cases SET {name} = ({name} = 'true')")
        self.execute(f"ALTER TABLE cases MODIFY {name} {sql_type}")


class ClickHouse(Database):
    def execute(self, statement):
        output = self.connection.query(statement, "JSONCompactStringsEachRow").bytes().decode()
        rows = map(json.loads, output.splitlines())
        return [tuple(None if cell == "ᴺᵁᴸᴸ" else float(cell) for cell in row) for row in rows]

    def quote(self, name):
        return super().quote(name.replace("\\", "\\\\"))

    def get_type(self, values):
        return f"Nullable({super().get_type(values)})"

    def load_table(self, columns):
        self.execute("SET default_table_engine = 'Memory'")
        super().load_table(columns)

    def insert(self, columns):
        def format_value(value):
            if isinstance(value, str):
                return f"unhex('{value.encode().hex()}')"
            return "NULL" if value is None else repr(value)

        rows = (f"({', '.join(map(format_value, row))})" for row in zip(*columns, strict=True))
        self.execute(f"INSERT INTO cases VALUES {', '.join(rows)}")

    def convert_column(self, name, sql_type):
        value = name
        if sql_type.startswith("TIMESTAMP"):
            value = f"parseDateTime64BestEffort({name}, 6, 'UTC')"
            sql_type = "DateTime64(6, 'Asia/Tokyo')"
        select_list = f"* REPLACE CAST({value} AS Nullable({sql_type})) AS {name}"
        self.execute(f"CREATE OR REPLACE TABLE converted AS SELECT {select_list} FROM cases")
        self.execute("EXCHANGE TABLES cases AND converted")


class Spark(Database):
    def execute(self, statement):
        return self.connection.sql(statement).collect()

    def load_table(self, columns):
        self.table = self.connection.createDataFrame(pa.table(columns))
        self.table.createOrReplaceTempView("cases")

    def convert_column(self, name, sql_type):
        self.table = self.table.withColumn(name, self.table[name].cast(sql_type))
        self.table.createOrReplaceTempView("cases")


DIALECTS = ["duckdb", "sqlite", "postgres", "mysql", "clickhouse"]
"""The default dialects. Spark takes about 1 s per query, so tests request it explicitly."""


@pytest.fixture(scope="module", params=DIALECTS)
def database(request):
    match request.param:
        case "duckdb":
            engine = DuckDB("duckdb", duckdb.connect())
            engine.execute(f"SET TIME ZONE '{SESSION_TIME_ZONE}'")
        case "sqlite":
            engine = SQLite("sqlite", sqlite3.connect(":memory:"))
        case "postgres":
            engine = PostgreSQL("postgres", request.getfixturevalue("postgres"))
            engine.execute(f"SET TIME ZONE '{SESSION_TIME_ZONE}'")
        case "mysql":
            engine = MySQL("mysql", request.getfixturevalue("mariadb"))
            engine.execute("SET time_zone = '-05:00'")
        case "clickhouse":
            from chdb.session import Session

            engine = ClickHouse("clickhouse", Session())
            engine.execute(f"SET session_timezone = '{SESSION_TIME_ZONE}'")
        case "spark":
            engine = Spark("spark", request.getfixturevalue("spark"))
            engine.execute(f"SET TIME ZONE '{SESSION_TIME_ZONE}'")
    yield engine
    if request.param in ("duckdb", "sqlite", "clickhouse"):  # the others have their own fixtures
        engine.connection.close()
