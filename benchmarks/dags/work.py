"""What both sides are to do. Each has a file of its own, so that neither pays for the other's imports."""

HOST = "host0"
CODE, JOB, DOWNLOADS, REMOTE = (
    f"{{{{ dag_run.conf.{key} }}}}" for key in ("code", "job", "downloads", "remote")
)
# What the job's output is later found to hold shows that the files and the setup were there.
SETUP = "mkdir out && find . -name '*.py' | wc -l > out/sources"
