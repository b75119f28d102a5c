# Needs both gauges in the custom metrics API, for example from prometheus-adapter. The higher replica count applies.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: clearhead
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: Deployment, name: clearhead }
  minReplicas: 2
  maxReplicas: 10
  metrics:
    - type: Pods
      pods:
        metric: { name: clearhead_queue_length }
        target: { type: AverageValue, averageValue: "4" }
    # A fully loaded pod can have an empty queue. This metric prevents scaling such pods down.
    - type: Pods
      pods:
        metric: { name: clearhead_running_requests }
        target: { type: AverageValue, averageValue: "16" }
  behavior:
    scaleDown:
      stabilizationWindowSeconds: 300
      policies:
        - { type: Pods, value: 1, periodSeconds: 60 }
