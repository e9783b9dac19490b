package launch

import (
	"fmt"
	"strings"
)

// An identity is all that a launcher says to tell one job from another. It must leave out whatever can differ
// between the ranks of one job, or they would never meet.

// maxShownBytes is how much of a value goes into an identity whole.
const maxShownBytes = 100

// show lists those of some variables that are set.
func (env environment) show(names ...string) string {
	var words []string
	for _, name := range names {
		if value := env(name); len(value) > maxShownBytes {
			words = append(words, name+"~"+digest(value))
		} else if value != "" {
			words = append(words, fmt.Sprintf("%s=%+q", name, value))
		}
	}
	return strings.ReplaceAll(strings.Join(words, " "), `"`, "'") // Logs would escape double quotes.
}

// noIdentity serves weft run, whose jobs are already told apart by their random tokens.
func noIdentity(environment) string { return "" }

// slurmJob tells apart two submissions of a script that sets the ranks' variables itself. Outside a step, ranks on other
// hosts may have been started by ssh, and know of no job.
func slurmJob(env environment) string {
	if env("SLURM_STEP_ID") == "" && !isLoopback(masterHost(env)) && !isLocal(env("WEFT_ADDR")) {
		return ""
	}
	return env.show("SLURM_JOB_ID")
}

// torchIdentity includes the restart count and the master's name only if one agent started all ranks, since several agents
// may disagree on them.
func torchIdentity(env environment) string {
	identity := strings.TrimSpace(env.show("MASTER_PORT", "TORCHELASTIC_RUN_ID") + " " + slurmJob(env))
	if env("TORCHELASTIC_RUN_ID") != "" && env("LOCAL_WORLD_SIZE") == env("WORLD_SIZE") {
		identity += " " + env.show("MASTER_ADDR", "TORCHELASTIC_RESTART_COUNT") + " logs~" + digest(attemptFolder(env))
	}
	return identity
}

// openMPIIdentity has the PMIx server only on one host, since each has its own. Version 4's job ids are short, but
// it also draws a key for the job's transports.
func openMPIIdentity(env environment) string {
	names := []string{"PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "OMPI_MCA_orte_precondition_transports"}
	if env("OMPI_COMM_WORLD_LOCAL_SIZE") == env("OMPI_COMM_WORLD_SIZE") {
		names = append(names, "PMIX_SERVER_URI2", "PMIX_SERVER_TMPDIR")
	}
	return env.show(names...)
}

// hydraIdentity is empty on several hosts, where each has its own proxy.
func hydraIdentity(env environment) string {
	proxy, err := hydraProxy(env)
	if err != nil || env("MPI_LOCALNRANKS") != env("PMI_SIZE") {
		return ""
	}
	return "proxy=" + proxy
}

func slurmIdentity(env environment) string {
	return env.show("SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT")
}

// origin tells someone who did not expect to be in a job which variables say so.
func (env environment) origin(l *launcher) string {
	origin := env.show(l.rank, l.size)
	if l == &srun && env("SLURM_PTY_PORT") != "" {
		return origin + "; a shell from srun --pty has no peers: start the program there with srun --overlap or weft run"
	}
	return origin
}
