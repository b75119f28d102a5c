apiVersion: v1
kind: Service
metadata:
  name: clearhead
spec:
  selector: { app.kubernetes.io/name: clearhead }
  ports:
    - { name: http, port: 80, targetPort: http }
