apiVersion: v1
kind: Service
metadata: {name: corelm}
spec:
  selector: {app: corelm-router}
  ports: [{port: 8000, targetPort: http}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: corelm-router}
spec:
  selector:
    matchLabels: {app: corelm-router}
  template:
    metadata:
      labels: {app: corelm-router}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: router
          image: corelm-router
          env:
            - {name: NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
            # In full, because HAProxy does not use the search domains.
            - {name: REPLICAS, value: "_http._tcp.corelm-replicas.$(NAMESPACE).svc.cluster.local"}
          ports: [{name: http, containerPort: 8000}]
          resources:
            requests: {cpu: 250m, memory: 256Mi}
            limits: {memory: 5Gi}  # for maxconn clients that all read long replies slowly
          # The delay lets it find the replicas first.
          readinessProbe: {tcpSocket: {port: http}, initialDelaySeconds: 5}
          livenessProbe: {tcpSocket: {port: http}}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
