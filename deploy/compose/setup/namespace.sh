# Creates the namespace, and waits until workers can use it. Safe to repeat.
set -u

# The server's port opens before it takes calls, and a new namespace takes seconds to be seen.
for _ in $(seq 60); do
    temporal operator search-attribute list --namespace default >/dev/null && exit 0
    temporal operator namespace create --namespace default --retention 720h
    sleep 2
done
exit 1
