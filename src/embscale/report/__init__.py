"""The report: one page that opens offline, with figures and tables for publication beside it."""
