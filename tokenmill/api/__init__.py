"""The edge: each function turns its arguments into specs, and runs a job. No argument dataclass goes further."""
