# Creates the journal's bucket. Safe to repeat.
set -eu

ask() { echo "$1" | weed shell -master=127.0.0.1:9333; }
exists() { ask s3.bucket.list | grep -w perdure; }

exists || ask "s3.bucket.create -name perdure"
exists
