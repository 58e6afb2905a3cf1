# A vLLM pod that joins its node's store. All that it shares with the server is the folder.
apiVersion: v1
kind: Pod
metadata:
  name: vllm
spec:
  nodeSelector:
    kvflash: enabled
  terminationGracePeriodSeconds: 60
  securityContext:
    supplementalGroups: [10001]  # The server's --group, for an image that does not run as root.
  initContainers:
    # On a new node, an engine that came first would make a store of its own, of 10 GiB.
    - name: wait-for-store
      image: vllm-kvflash:0.1.0
      command: [sh, -c, "until kvflash stat /kv; do sleep 2; done"]
      volumeMounts:
        - {name: kv, mountPath: /kv}
  containers:
    - name: vllm
      image: vllm-kvflash:0.1.0
      command: [kvflash, vllm, /kv, --]
      args: [HuggingFaceTB/SmolLM2-135M-Instruct]  # The arguments of `vllm serve`.
      ports:
        - {name: http, containerPort: 8000}
      resources:
        limits: {nvidia.com/gpu: "1"}
      volumeMounts:
        - {name: kv, mountPath: /kv}
        - {name: shm, mountPath: /dev/shm}
  volumes:
    - name: kv
      hostPath: {path: /mnt/nvme/kv, type: Directory}
    - name: shm
      emptyDir: {medium: Memory, sizeLimit: 24Gi}  # vLLM's buffer takes up to three quarters.
