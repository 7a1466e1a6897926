"""An environment that is a SQLite database, which the model changes with SQL."""

import json
import sqlite3
from contextlib import closing

import perdure

SQL = {
    "type": "function",
    "name": "sql",
    "description": "Run one SQL statement, and get its rows.",
    "parameters": {
        "type": "object",
        "properties": {"statement": {"type": "string"}},
        "required": ["statement"],
    },
}


class SqliteBackend(perdure.EnvironmentBackend):
    """Its state is a dump of the database, so a retried step starts from the state before it."""

    class Options(perdure.Options):
        max_rows: int = 20

    tools = (SQL,)
    traits = perdure.EnvironmentTraits(state="records")

    def check_row(self, row: dict) -> None:
        for field in ("setup", "check"):
            if not isinstance(row.get(field), str):
                raise ValueError(f"it needs SQL in the field `{field}`")

    async def seed(self, session: perdure.Session) -> perdure.SeedResult:
        return perdure.SeedResult(None, {"dump": session.task["setup"]})

    async def call(self, session: perdure.Session, call: perdure.ToolCall) -> perdure.ToolResult:
        with closing(_opened(session)) as database:
            try:
                statement = json.loads(call.arguments)["statement"]
                rows = database.execute(statement).fetchmany(self.options.max_rows)
            except (sqlite3.Error, ValueError, KeyError, TypeError) as mistake:
                return perdure.ToolResult(repr(mistake), session.state, error="bad_sql")
            return perdure.ToolResult(repr(rows), {"dump": "\n".join(database.iterdump())})

    async def verify(self, session: perdure.Session, response: perdure.Response) -> float:
        with closing(_opened(session)) as database:
            try:
                return float(database.execute(session.task["check"]).fetchone() == (1,))
            except sqlite3.Error:
                # The model has dropped what the check reads.
                return 0.0


def _opened(session: perdure.Session) -> sqlite3.Connection:
    database = sqlite3.connect(":memory:", isolation_level=None)
    database.executescript(session.state["dump"])
    # The model may reach no file, and may not compute for ever.
    database.setlimit(sqlite3.SQLITE_LIMIT_ATTACHED, 0)
    database.set_progress_handler(lambda: True, 10_000_000)
    return database
