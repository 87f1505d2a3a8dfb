# pinfold-nri on each node that has the label pinfold/nri=on. See docs/kubernetes.md.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: pinfold-nri
  namespace: kube-system
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: pinfold-nri
  template:
    metadata:
      labels:
        app.kubernetes.io/name: pinfold-nri
    spec:
      nodeSelector:
        pinfold/nri: "on"
      tolerations:
        - operator: Exists
      priorityClassName: system-node-critical
      # It never talks to the API server.
      automountServiceAccountToken: false
      enableServiceLinks: false
      containers:
        - name: pinfold-nri
          image: localhost/pinfold-nri:0.2.0 # Name your own registry here.
          args:
            - --reserve=core:0
            - --cgroups=/host/cgroup
          resources:
            # No CPU limit: the runtime drops a plugin that answers late.
            requests: {cpu: 50m, memory: 32Mi}
            limits: {memory: 128Mi}
          securityContext:
            # Root owns the socket and the cgroup files, so no capability is needed.
            runAsUser: 0
            capabilities: {drop: [ALL]}
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: nri, mountPath: /run/nri, readOnly: true}
            - {name: cgroup, mountPath: /host/cgroup}
            - {name: cpu-policy, mountPath: /var/lib/kubelet/cpu_manager_state, readOnly: true}
            - {name: memory-policy, mountPath: /var/lib/kubelet/memory_manager_state, readOnly: true}
            - {name: status, mountPath: /run/pinfold-nri}
      volumes:
        # The directory, since containerd makes a new socket at each start.
        - {name: nri, hostPath: {path: /run/nri, type: Directory}}
        - {name: cgroup, hostPath: {path: /sys/fs/cgroup, type: Directory}}
        # Only these two files, since kubelet's directory also has the pods' secrets.
        - {name: cpu-policy, hostPath: {path: /var/lib/kubelet/cpu_manager_state, type: File}}
        - {name: memory-policy, hostPath: {path: /var/lib/kubelet/memory_manager_state, type: File}}
        - {name: status, emptyDir: {}}
