"""What the Job controller and a kubelet make of a Job's template."""

import re


def _expanded(text, variables):
    return re.sub(r"\$\$|\$\(([^)]*)\)", lambda match: variables.get(match[1], match[0]) if match[1] else "$", text)


def pod_of(job, index):
    """The command, the variables and the folder of one pod."""
    (container,) = job["spec"]["template"]["spec"]["containers"]
    fields = {"spec.nodeName": f"node{index}", "metadata.labels['batch.kubernetes.io/controller-uid']": "one-uid"}
    variables = {}
    for entry in container["env"]:
        if "value" in entry:
            variables[entry["name"]] = _expanded(entry["value"], variables)
        else:
            variables[entry["name"]] = fields[entry["valueFrom"]["fieldRef"]["fieldPath"]]
    variables["JOB_COMPLETION_INDEX"] = str(index)
    return [_expanded(word, variables) for word in container["command"]], variables, container.get("workingDir")
