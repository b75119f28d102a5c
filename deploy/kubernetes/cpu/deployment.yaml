apiVersion: apps/v1
kind: Deployment
metadata:
  name: clearhead
spec:
  # No replica count: the autoscaler sets it.
  selector:
    matchLabels: { app.kubernetes.io/name: clearhead }
  strategy:
    rollingUpdate: { maxUnavailable: 0, maxSurge: 1 }
  template:
    metadata:
      labels: { app.kubernetes.io/name: clearhead }
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
    spec:
      enableServiceLinks: false # the Service would set CLEARHEAD_PORT to a URL
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 40 # 5 s for preStop, 30 s for running requests, 5 s to exit
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { app.kubernetes.io/name: clearhead }
      containers:
        - name: clearhead
          image: clearhead:cpu
          env:
            - name: CLEARHEAD_API_KEY
              valueFrom:
                secretKeyRef: { name: clearhead, key: api-key, optional: true }
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: { name: clearhead, key: hf-token, optional: true }
          ports:
            - { name: http, containerPort: 8000 }
          # Threads and the memory budget follow the limits. Equal requests and whole cores let the kubelet pin them.
          resources:
            requests: { cpu: "2", memory: 3Gi }
            limits: { cpu: "2", memory: 3Gi }
          startupProbe: # ten minutes to download the model
            httpGet: { path: /health, port: http }
            periodSeconds: 2
            failureThreshold: 300
          readinessProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            preStop: # keep serving until the Service has stopped sending requests here
              exec: { command: [sleep, "5"] }
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: cache, mountPath: /cache }
      volumes:
        - name: cache
          emptyDir: { sizeLimit: 10Gi }
