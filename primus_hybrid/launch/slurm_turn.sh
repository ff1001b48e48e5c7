# One turn of the job: `take_turn SRUN_ARGUMENTS` trains, and then ends the job, requeues it or goes on to its next run.
job_log=/proc/$$/fd/2

say() { echo "job $SLURM_JOB_ID: $*" >&2; }
contents() { cat "$1" 2>/dev/null; }
job_field() { grep -oE "(^| )$1=[^ ]*" <<<"$job" | tail -n 1 | cut -d= -f2; }
was_preempted() { [[ $(job_field PreemptTime) == [0-9]* ]]; }
log_of_this_turn() { [ -f "$job_log" ] && tail -c +$((log_start + 1)) "$job_log"; }
with_commas() { local IFS=,; echo "$*"; }

end_job() {
    rm -f "$failures_file" "$avoided_file"
    exit "$1"
}

# A job goes on only if it has another run, and this one has reached its last step and was not stopped by hand.
end_run() {
    [ -d "$last_checkpoint" ] || end_job 0
    rm -f "$failures_file" "$avoided_file"
    trap : USR1 TERM # The next srun must not inherit that they are ignored.
}

# Only a run with a remote_run_dir has a spare config. Its launcher restores the other files from the bucket.
remake_lost_folder() {
    [ -n "$spare_config" ] && [ ! -e "$config_file" ] || return
    say "$run_dir was lost, so the run goes on from its bucket."
    mkdir -p "$run_dir" && printf %s "$spare_config" >"$config_file.partial" && mv "$config_file"{.partial,}
    # The count of failures was lost too. Until a step is restored or saved, the earlier turns pass for failures.
    local turns=${SLURM_RESTART_COUNT:-0}
    echo $((turns < 2 ? turns : 2)) >"$failures_file"
}

# Whether this is the third turn in a row that failed and saved nothing. A turn that cannot be counted is the last too.
is_hopeless() {
    local failures=0 step_then=
    [ -s "$failures_file" ] && read -r failures step_then <"$failures_file"
    local saved=$(contents "$last_save_file")
    [ "$saved" = "$step_then" ] || failures=0
    if [ "$saved" = "$saved_before" ] && ! was_preempted; then
        failures=$((failures + 1))
    fi
    if ! echo "$failures $saved" >"$failures_file"; then
        say "giving up, because $run_dir cannot be written."
    elif [ "$failures" -ge 3 ]; then
        say "giving up, because three turns in a row saved no new step. In the last, $1."
    else
        return 1
    fi
}

# Excludes as many bad nodes as the job can spare, the newest first, besides those that the user has excluded.
# Slurm changes only a job that is pending. It starts no new turn while this script lives, and kills it in 30 seconds.
avoid_bad_nodes() {
    local own=() avoided=() list=$(job_field ExcNodeList) deadline=$((SECONDS + 15)) host reason answer
    [ -s "$bad_nodes_file" ] || [ -s "$avoided_file" ] || return
    if [ -n "$list" ] && [ "$list" != "(null)" ]; then
        mapfile -t own < <(scontrol show hostnames "$list" | grep -vxF -f <(contents "$avoided_file"))
    fi
    while [ "$SECONDS" -lt "$deadline" ] && IFS=$'\t' read -r host reason; do
        [[ " ${own[*]} " == *" $host "* ]] && continue
        list=$(with_commas "${own[@]}" "${avoided[@]}" "$host")
        # Only Slurm knows which nodes have what the job asks for.
        if answer=$(sbatch --test-only --nodes="$SLURM_JOB_NUM_NODES" --partition="$(job_field Partition)" \
            --exclude="$list" "$0" 2>&1 </dev/null); then
            avoided+=("$host")
            say "the next turn avoids $host: $reason"
        else
            say "$host stays, because the job could not start without it (${answer##*$'\n'}): $reason"
        fi
    done < <(contents "$bad_nodes_file" | tac | awk -F '\t' 'NF && !seen[$1]++')
    if scontrol update JobId="$SLURM_JOB_ID" ExcNodeList="$(with_commas "${own[@]}" "${avoided[@]}")"; then
        printf '%s\n' "${avoided[@]}" >"$avoided_file"
    else
        say "Slurm refused to exclude these nodes, so the next turn may get them again."
    fi
}

# Takes the reason, and the exit status of this turn.
requeue() {
    remake_lost_folder
    is_hopeless "$1" && end_job 1
    say "$1, so the job goes back into the queue."
    if ! scontrol requeue "$SLURM_JOB_ID"; then
        say "Slurm refused that, and the run is unfinished. Submit the script again."
        end_job 1
    fi
    avoid_bad_nodes
    wait
    exit "$2"
}

# Acts if Slurm is ending this turn itself. It kills the script soon, so this cannot wait for the ranks' save.
follow_slurm() {
    # A controller that is busy or restarting may not answer. A blind requeue would bring a cancelled job back.
    for _ in {1..30}; do
        job=$(scontrol show job "$SLURM_JOB_ID") && break
        sleep 10
    done
    case $(job_field JobState) in RUNNING | SIGNALING | SUSPENDED | "") return ;; esac
    trap '' TERM
    if [ "$(job_field Restarts)" != "${SLURM_RESTART_COUNT:-0}" ]; then
        say "Slurm has put the job back into the queue."
        avoid_bad_nodes
        wait
        exit 143
    elif [ "$(job_field Reason)" = TimeLimit ]; then
        requeue "the time ran out before the ranks had stopped" 143
    # Under PreemptMode=CANCEL, only the log tells this from an scancel during the grace time.
    elif was_preempted && log_of_this_turn | grep -aq "JOB $SLURM_JOB_ID ON .* DUE TO PREEMPTION"; then
        requeue "Slurm pre-empted the job" 143
    fi
    say "the job was cancelled, with its run unfinished."
    wait
    end_job 143
}

# srun passes SIGUSR1 on to the launchers, which save and stop. It would answer SIGTERM by killing them.
stop_ranks() {
    stopped_by=$1
    kill -USR1 "$step" 2>/dev/null
}

take_turn() {
    failures_file="$run_dir/.slurm-$SLURM_JOB_ID.failures"
    avoided_file="$run_dir/.slurm-$SLURM_JOB_ID.avoided"
    remake_lost_folder
    saved_before=$(contents "$last_save_file") log_start=$(stat -L -c %s "$job_log") stopped_by=
    rm -f "$requeue_file"
    # The launchers end together. --kill-on-bad-exit would kill the last of them before it has said why.
    srun --kill-on-bad-exit=0 --wait=60 "$@" &
    step=$!
    trap 'stop_ranks "Slurm warned of the end of the turn"' USR1
    trap 'follow_slurm; stop_ranks "the script got SIGTERM"' TERM
    # A signal interrupts `wait`.
    while kill -0 "$step" 2>/dev/null; do wait "$step"; done
    wait "$step"
    local status=$?
    trap '' USR1 TERM
    # srun gives the highest status, so a launcher that was killed hides another's 2 or 3.
    if [ "$status" -gt 3 ] && [[ $(log_of_this_turn | grep -a '^srun: ') =~ exit\ code\ ([23])($|[^0-9]) ]]; then
        status=${BASH_REMATCH[1]}
    fi
    case $status in
    0) [ -n "$stopped_by" ] || [ -e "$requeue_file" ] || { end_run; return; } ;;
    2 | 3)
        say "training ended with status $status, which another turn would not mend."
        end_job "$status"
        ;;
    esac
    follow_slurm
    if was_preempted; then
        requeue "Slurm pre-empted the job" "$status"
    elif [ "$status" = 0 ]; then
        requeue "${stopped_by:-the run stopped at a limit of its own}" 0
    fi
    requeue "srun ended with status $status" "$status"
}
