#!/bin/bash
# Run this at every boot of a spot VM:   spot-vm.sh +exp=llm run.root=s3://my-bucket/runs preemption.cloud=aws
# It trains until the run is finished, fails or is stopped, and exits with that status.

shutting_down=
trap 'shutting_down=yes; kill -TERM $(jobs -p) 2>/dev/null' TERM
trap : INT # Ctrl-C reaches the trainer by itself

while true; do
    # In the background, because bash holds a trap back until a foreground command ends.
    python -m expmgr.train "$@" &
    while kill -0 $! 2>/dev/null; do wait $!; done # a trap cuts a wait short
    wait $!
    status=$?
    [[ $status == 75 && -z $shutting_down ]] || exit $status
    # A machine that was given notice is usually gone before this ends.
    sleep "${RELAUNCH_SECONDS:-150}" &
    wait $! || exit $status
done
