# A patch of the CPU deployment.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: clearhead
spec:
  strategy: # an update must not wait for a spare GPU
    rollingUpdate: { maxUnavailable: 1, maxSurge: 0 }
  template:
    spec:
      tolerations:
        - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
      containers:
        - name: clearhead
          image: clearhead:cuda
          env:
            - { name: CLEARHEAD_DEVICE, value: cuda } # disables the fallback to the CPU
          resources:
            requests: { cpu: "4", memory: 12Gi, nvidia.com/gpu: "1" }
            limits: { cpu: "4", memory: 12Gi, nvidia.com/gpu: "1" }
