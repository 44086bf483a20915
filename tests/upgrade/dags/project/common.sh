# For every job. The test and the job meet in the folder $MARKS.
set -e
rank=$SKYPILOT_NODE_RANK
echo "$rank" >> "$MARKS/ranks"
test -e installed

# write PATH TEXT
write() { mkdir -p "${1%/*}"; printf %s "$2" > "$1"; }
await_upgrade() { echo "$rank" >> "$MARKS/waiting"; until [ -e "$MARKS/go" ]; do sleep 0.2; done; }
